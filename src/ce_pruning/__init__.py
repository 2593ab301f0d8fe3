"""Distributed Taylor pruning: UAVs rank and fine-tune, edges average, and the cloud decides."""
