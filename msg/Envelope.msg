# Authentication header of every message and service call that can change a model. Replay protection
# uses these fields instead of header stamps, which repeat when a bag loops.

uint64 session        # random ID, generated at each start of the sender
uint64 sequence       # increases with each message on a topic, or each call of a service
uint64[<=4] audience  # the challenges (nonces) of the intended receivers
uint8[<=32] mac       # HMAC-SHA256 with the fleet's key
