package workspace

import (
	"os"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Walk returns what a download would list at or below a path of root. It stops soon after most files.
func Walk(root *os.Root, name string, most int) (files []*pb.FileInfo) {
	for after := ""; ; after = string(files[len(files)-1].GetPath()) {
		l := lister{root: root, after: strings.Split(after, "/"), page: &pb.FileAnswer{}}
		l.visit(name)
		if files = append(files, l.page.Files...); len(l.page.Files) == 0 || !l.page.More || len(files) > most {
			return files
		}
	}
}
