package disk

import "os"

// Identity identifies the cluster and the member that a directory belongs to. It never changes.
type Identity struct {
	ClusterID uint64 `json:"cluster_id"`
	MemberID  uint64 `json:"member_id"`
	// Members is the membership at the time the directory was created.
	Members []Member `json:"members"`
	// Joined is set if the cluster's history did not begin with this directory's log, because the member was added,
	// restored or recovered. Such a member never bootstraps.
	Joined bool `json:"joined,omitempty"`
	// DataDirID is chosen at random when the directory is created, and distinguishes it from the member's other ones.
	DataDirID uint64 `json:"disk"`
}

type Member struct {
	ID       uint64   `json:"id"`
	Name     string   `json:"name"`
	PeerURLs []string `json:"peer_urls"`
}

type manifest struct {
	Identity
	LogStore string `json:"log_store"`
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
