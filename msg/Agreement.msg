# How each view compares with the other views, for one scene.

Envelope envelope
std_msgs/Header header
string[] views
string[] classes

# Row-major (view, class) arrays. The reference labels are fused from the other views.
uint32[] agreed        # objects of this class in both the reference labels and the view
uint32[] missed        # only in the reference labels
uint32[] extra         # only in the view's detections
float32[] agreement    # agreed / (agreed + missed + extra) over recent scenes; NaN if the sum is 0

# For each view.
uint64[] frames        # the view's frame number
float32[] signs        # the six image statistics of the view's Observation
float32[] reliability  # from 0 to 1, over recent scenes
