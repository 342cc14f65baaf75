"""One update: phases, stages, epochs, advantages and targets."""
