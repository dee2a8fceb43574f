"""The page that `gputop report` writes: `series` gathers, `content` and `charts` word and draw, `render` escapes."""
