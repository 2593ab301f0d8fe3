"""The methods that train each type of patch."""
