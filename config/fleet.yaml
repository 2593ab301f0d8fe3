# Three synchronised cameras on one aircraft. docs/reference/fleet.md lists every key.
output: ~/cloud_edge_results
views:
  north:
    topic: /north/camera/image_raw
  west:
    topic: /west/camera/image_raw
    rotation: 90
  oblique:
    topic: /oblique/camera/image_raw
    homography: [[1.1, 0.05, -20], [0, 1.2, -35], [0, 0.0001, 1]]
