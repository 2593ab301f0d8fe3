# The result of a Transfer request, or of a rollback or an operator's change. Agreement and mAP50
# are measured against the other views' labels, on held-out locations.

Envelope envelope
string view
uint64 action      # the Transfer's action ID; 0 for a rollback or an operator's change
string remedy      # the patch type
string class_name  # comma-separated if there are several
bool accepted      # whether patches were applied
string reason
float64 agreement_before
float64 agreement_after
float64 map50_before
float64 map50_after
float64 seconds    # CPU time, summed over all cores
uint32 size        # total size of the stored patches, in bytes
string patch       # comma-separated IDs: the applied patches if `accepted`, else the reverted ones
string model       # the view's model identity after the change
