"""Where the work runs: executors, ONNX sessions, the model store and process tuning."""
