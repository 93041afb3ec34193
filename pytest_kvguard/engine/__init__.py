"""The process boundary: clients, the warm fork server, deadlines and GPU leases."""
