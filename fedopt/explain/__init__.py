"""EXPLAIN: `model` describes a physical plan, and `text`, `json_document` and `html` render that description.

`explanation` is the public object that ties them together. A batch query over sites has a schedule in place
of a dataflow, which `batch_schedule` describes with the same building blocks.
"""
