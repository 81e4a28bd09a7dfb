package outputs

import "fmt"

// NodeFrom is the folder of a workspace that took a job's files over in an attempt, on a node that had run the job
// before. A folder has only one workspace that writes to it, however late. An attempt of zero gives Node.
func (l Layout) NodeFrom(name string, attempt uint32) string {
	if attempt == 0 {
		return l.Node(name)
	}
	return fmt.Sprint(l.Node(name), "@", attempt)
}
