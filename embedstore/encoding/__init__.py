"""The batch job: plan what is new, have workers encode it, and publish the rows."""
