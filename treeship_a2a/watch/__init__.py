"""`treeship-a2a watch`: one follower of the ledger, which tells people and trips halts."""
