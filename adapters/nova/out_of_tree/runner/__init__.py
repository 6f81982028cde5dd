"""The program that runs under the Python of the cloud's Nova.

That Python may be as old as 3.9, and does not have shardsched. These modules therefore import only each other, the
standard library, Nova and Nova's libraries.
"""
