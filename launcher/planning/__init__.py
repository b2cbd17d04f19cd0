"""Turns a recipe and the hardware into a plan, or into a refusal that suggests how to make the job fit.

`decision.py` is the entry point. `constraints.py` and `layouts.py` list the settings and parallel layouts that the
recipe allows. `search.py` finds the fastest settings that fit for each layout, `planner.py` picks among the layouts,
and `assembling.py` builds the plan.

The search gets its memory predictions from `engines/`, and its time estimates from `timing.py`. Both rely on `costs/`,
which traces the model on fake tensors.
"""
