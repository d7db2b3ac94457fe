"""Many runs from one file: planning them, running them and reporting on them."""
