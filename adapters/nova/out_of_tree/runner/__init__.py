"""The program that runs under the Python of the cloud's Nova.

That Python may be as old as 3.9, and has neither shardsched nor its dependencies. These modules therefore import only
the standard library, Nova and each other.
"""
