# The pose and calibration of a moving camera at the time of a frame.

float64[3] position     # metres east and north of the origin, and above the ground
float32[4] orientation  # quaternion of the optical frame: x, y, z, w
float64[<=2] origin     # latitude and longitude; empty if unknown
float32[4] intrinsics   # fx, fy, cx, cy in the frame's pixels, from its top left corner
string distortion_model
float32[] distortion    # as in sensor_msgs/CameraInfo
