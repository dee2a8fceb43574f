"""Draw several hosts: the verdict, the heat map, waste by job and by user, and the advice."""

from gputop.render.fleet.summary import advice_pane, title, verdict

__all__ = ["advice_pane", "title", "verdict"]
