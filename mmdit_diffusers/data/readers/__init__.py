"""One module for each way of keeping images. Each turns its data into a `Reader` of records."""
