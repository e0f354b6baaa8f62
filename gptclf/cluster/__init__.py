"""Gets the stages onto Ray. Only this package and `serving` import Ray."""
