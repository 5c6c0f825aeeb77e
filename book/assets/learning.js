// Predictions, exercises and sliders.
