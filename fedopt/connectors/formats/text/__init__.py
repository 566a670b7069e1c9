"""Line-oriented text formats: block splitting, the CSV and JSON parsers, and schema inference."""
