"""How many instances a model needs: measuring its demand, and turning that into a number for an autoscaler."""
