"""What people do first with a pretrained model."""
