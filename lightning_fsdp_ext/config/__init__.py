"""Arguments, policies and the stock strategy's idioms, checked and put in one `Config`. It knows no Lightning."""
