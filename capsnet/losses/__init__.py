"""Loss functions. Shapes: B images, J classes.

A loss part maps the class capsules and the multi-hot labels `present` [B, J] to losses [B].
"""
