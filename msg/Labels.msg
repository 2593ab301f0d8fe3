# Pseudo-labels for one frame of a view, fused from the other views, in that frame's pixels.

Envelope envelope
string view
uint64 frame
Objects objects
# For each reference view, a 3x3 homography from this frame's pixels to that view's unit square.
float32[] footprints
