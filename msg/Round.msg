# Header of every pruning request and response.

string sender   # the node's name
string run      # random run ID, unchanged when the cloud node resumes from a checkpoint
uint32 number   # the round number, starting at 1
string model    # the identity of the round's input model
