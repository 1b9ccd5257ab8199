"""One HTML page that shows what a buffer holds.

`page` writes the HTML, `scan` reads the steps, and `pictures` draws. All that comes from the buffer is
escaped, and the page may load nothing and run nothing.
"""
