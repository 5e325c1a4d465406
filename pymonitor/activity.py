Activity = object
