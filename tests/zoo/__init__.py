"""Small models as users write them, each with the truth about its inputs and outputs."""

from zoo import classifiers, containers, coordinates, dense, heads, several_inputs, several_outputs, tokens, volumes

TOPICS = (classifiers, heads, dense, several_outputs, several_inputs, volumes, tokens, coordinates, containers)
CASES = [case for topic in TOPICS for case in topic.CASES]
