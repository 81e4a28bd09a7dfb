package musterv1

// The names of a CheckpointStorage's credentials among a job's secrets.
const (
	SecretAccessKey        = "checkpoint_storage.access_key"
	SecretSecretKey        = "checkpoint_storage.secret_key"
	SecretConnectionString = "checkpoint_storage.connection_string"
	SecretCredential       = "checkpoint_storage.credential"
)

// StorageSaved is a task's storage note once all its outputs are in storage.
const StorageSaved = "saved to storage"

// StorageNotSaved begins a task's storage note once its agent has given the last copy up.
const StorageNotSaved = "not all saved to storage"
