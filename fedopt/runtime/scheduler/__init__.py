"""Tasks, their queues, and the worker threads that run them."""
