"""Tables to join, as spreadsheets and programs really save them."""
