"""A request becomes tokens: encoding, messages, tools and output shapes."""
