"""A lab in the browser: the backward pass of attention and its memory, one cell at a time.

The browser sends a page's fields as typed. A module of `pages` calls the library and answers with every number
already formatted, so the scripts in `static` only draw. `lessons` holds each page's presets and questions.
"""
