package disk

import "os"

// Identity says whose directory this is. It never changes.
type Identity struct {
	ClusterID uint64 `json:"cluster_id"`
	MemberID  uint64 `json:"member_id"`
	// Members are those that there were when the directory was made.
	Members []Member `json:"members"`
	// Joined says that the cluster's history did not begin with this directory's
	// log: the member was added, restored or recovered. It never bootstraps.
	Joined bool `json:"joined,omitempty"`
	// Disk is drawn when the directory is made, and tells it from any other of the same member.
	Disk uint64 `json:"disk"`
}

// Member is one of Identity.Members.
type Member struct {
	ID       uint64   `json:"id"`
	Name     string   `json:"name"`
	PeerURLs []string `json:"peer_urls"`
}

// manifest is the record in the identity file.
type manifest struct {
	Identity
	LogStore string `json:"log_store"`
}

func writeManifest(path string, m manifest) error {
	record, err := encodeRecord(m)
	if err != nil {
		return err
	}
	return writeSynced(path, record)
}

func readManifest(path string) (m manifest, err error) {
	record, err := os.ReadFile(path)
	if err != nil {
		return m, err
	}
	if err := decodeRecord(record, &m); err != nil {
		return m, unreadable(identityFile, err)
	}
	return m, nil
}
