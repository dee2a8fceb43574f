"""Child processes that must end when gputop does, even if gputop is killed outright.

Start one with `process.ChildProcess`. Its subclass `tree.ProcessTree` is for a user's job, whose descendants may leave
its process group. `gputop run` uses neither, because its job must outlive gputop.
"""
