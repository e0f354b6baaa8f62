"""The engine that generates from a base and classifies with its heads."""
