# Detected objects, in a compact form for low-bandwidth radio links.

string[] classes
float32[] boxes        # x1, y1, x2, y2 for each object, in pixels
uint16[] class_scores  # row-major (object, class); 65535 represents a score of 1
