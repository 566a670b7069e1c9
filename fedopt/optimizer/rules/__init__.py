"""Rewrite rules over logical plans, and the driver that applies them.

The plans in the rules' docstrings are abbreviated from the text form of `plan.plan_text`.
"""
