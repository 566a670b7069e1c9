"""What the engines and the runtime share: batches, watermarks, the operator protocol and window buffers."""
