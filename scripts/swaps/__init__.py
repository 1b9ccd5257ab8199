"""Puts mmreplay's buffers into other libraries' tests, for `swap_tests.py`.

The module of each library has two functions. `swap()` replaces the library's buffer classes.
`may_use_a_buffer(parameters, source)` guesses from a test's parameters and source whether it uses one.
"""
