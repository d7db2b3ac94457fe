"""The site. Its source is the whole repository, so a link that works in a clone works there too."""

project = "ma2rl"
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*", "examples/plugin/README.md", "results/*/report.md"]
myst_heading_anchors = 4
html_theme = "furo"
html_title = project
html_extra_path = ["index.html"]  # At the site's root, it leads to the manual.
smartquotes = False  # They would change the dashes and quotes that people copy.
html_search_scorer = "docs/scorer.js"
