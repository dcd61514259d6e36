"""Face detection with MediaPipe and YuNet, its schedule, and shot boundary detection."""
