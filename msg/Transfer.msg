# The policy's request to a view: train a patch, and apply it if it passes validation.

Envelope envelope
string view
uint64 action      # request ID, which the PatchReport repeats
string remedy      # the patch type: statistics, sensor or class; empty means class
string class_name  # the target class of a class patch; empty tries every class
uint64 since       # the first frame number to train on
float64 deficit    # how far the view's agreement is below the best other view's, from 0 to 1
bool cancel        # true cancels the earlier request with this action ID
