"""Tables and figures from what runs have logged. Nothing here trains or plays.

`results` reads the runs, and `trials` groups them by experiment and task. `contents` turns trials
into a `document`, which `page` and `markdown` render. `files` puts it all together.
"""
