# Announces a node's challenge (in envelope.session), and the topics on which the node requires it.

Envelope envelope
string[] topics
