"""Serial sections, imaging rounds and movies: from the input files to the result directory."""
