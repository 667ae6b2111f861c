"""The slow, obvious replay buffer that the real ones are held to. It follows the docs, and shares no code.

It keeps Python lists of rows and draws nothing. `buffers` says which rows are live, `eviction` which go
next, `views` which are valid starts and what a view of each holds, and `samplers` what chance each has.
Fields go by flat name, such as "obs/camera".
"""
