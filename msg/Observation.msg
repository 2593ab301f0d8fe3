# The detections of one view in one frame.

Envelope envelope
std_msgs/Header header  # copied from the image
string view
uint64 frame            # frame number, which the Labels message repeats
string model            # model identity: hash of the base model, and hash of the patches
uint32 width
uint32 height
Objects objects
float32[6] signs        # image statistics: brightness, contrast, detail, grain, colour, polarity
Viewpoint[<=1] viewpoint  # set only for a moving camera
bool kept true          # whether the view caches the frame, and therefore needs its labels
