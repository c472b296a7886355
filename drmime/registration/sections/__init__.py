"""The joint solution of serial sections and imaging rounds, from registrations of pairs."""
