"""From a recipe and the hardware to a plan, or to a refusal with its fixes.

`decision.py` is the way in. `constraints.py` and `layouts.py` list what the recipe allows, `search.py` finds each
layout's fastest choice that fits, `planner.py` picks among the layouts, and `assembling.py` writes the plan. The search
gets memory from `engines/` and time from `timing.py`, which both build on the model's traces in `costs/`.
"""
